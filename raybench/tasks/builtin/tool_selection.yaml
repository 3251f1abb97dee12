task: tool_selection
output_type: generate_until
custom_dataset: !function raybench.tasks.tools.task.load
test_split: test
num_fewshot: 0
doc_to_text: !function raybench.tasks.tools.task.doc_to_text
doc_to_target: !function raybench.tasks.tools.task.doc_to_target
process_results: !function raybench.tasks.tools.task.process_results
generation_kwargs:
  until: ["\nRequest:", "\nTools:"]
  do_sample: false
metric_list:
  - {metric: accuracy, aggregation: mean, higher_is_better: true}
  - {metric: precision, aggregation: mean, higher_is_better: true}
  - {metric: recall, aggregation: mean, higher_is_better: true}
  - {metric: unreadable, aggregation: mean, higher_is_better: false}
  - {metric: accuracy_1, aggregation: mean, higher_is_better: true}
  - {metric: precision_1, aggregation: mean, higher_is_better: true}
  - {metric: recall_1, aggregation: mean, higher_is_better: true}
  - {metric: unreadable_1, aggregation: mean, higher_is_better: false}
  - {metric: accuracy_2, aggregation: mean, higher_is_better: true}
  - {metric: precision_2, aggregation: mean, higher_is_better: true}
  - {metric: recall_2, aggregation: mean, higher_is_better: true}
  - {metric: unreadable_2, aggregation: mean, higher_is_better: false}
  - {metric: accuracy_other, aggregation: mean, higher_is_better: true}
  - {metric: precision_other, aggregation: mean, higher_is_better: true}
  - {metric: recall_other, aggregation: mean, higher_is_better: true}
  - {metric: unreadable_other, aggregation: mean, higher_is_better: false}
metadata:
  version: 1
  task_args: [tool_capacity, seed]
