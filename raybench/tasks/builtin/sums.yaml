task: sums
output_type: generate_until
custom_dataset: !function raybench.tasks.sums.load
test_split: test
num_fewshot: 0
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer.split('#### ')[-1]}}"
generation_kwargs:
  until: ["Question:"]
  do_sample: false
filter_list:
  - name: strict
    filter:
      - {function: regex, regex_pattern: '#### (\d+)'}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata:
  version: 1
  task_args: [documents, seed]
