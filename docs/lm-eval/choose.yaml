task: capitals_choose
dataset_path: json
dataset_kwargs:
  data_files:
    test: docs/lm-eval/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: "{{cities.index(capital)}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
  - metric: acc_norm
    aggregation: mean
    higher_is_better: true
