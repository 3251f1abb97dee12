import json

from benchmarks.search import run

if __name__ == "__main__":
    print(json.dumps(run(), indent=1))
