# yaml-language-server: $schema=../docs/recipe.schema.json
# The sets on which to compare two models. Paths start at the working directory. See docs/compare.md.
#   heldout compare A B recipes/compare.yaml 'validation.sets={mine: MINE.jsonl, other: OTHER.jsonl}'
data: {seq_len: 512}
training: {precision: fp32}
validation:
  sets:
    code: code.jsonl
    math: math.jsonl
    shakespeare: shakespeare.jsonl
    wiki: wiki.jsonl
