task: capitals_generate
dataset_path: json
dataset_kwargs:
  data_files:
    test: docs/lm-eval/capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Country: Italy\nCapital: Rome\n\nCountry: {{country}}\nCapital:"
doc_to_target: capital
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 12
  do_sample: false
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
