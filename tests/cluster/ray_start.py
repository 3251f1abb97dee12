"""The `ray` command, with clusters allowed and every node on loopback instead of a discovered address."""

from ray._private import ray_constants, services
from ray.scripts.scripts import main

if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_, **__: "127.0.0.1"
    main()
