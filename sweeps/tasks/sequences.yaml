# Go on with a familiar sequence for two more items: "march, april, may, june," is followed by "july, august".
task: sequences
output_type: generate_until
custom_dataset: !function sequences.load
test_split: test
num_fewshot: 0
doc_to_text: "{{start}},"
doc_to_target: "{{rest}}"
generation_kwargs:
  until: ["."]
  do_sample: false
filter_list:
  - name: two-items
    filter:
      - {function: regex, regex_pattern: '^\s*(\w+(?: ?, ?\w+)?)'}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: [" "]}
metadata:
  version: 1
