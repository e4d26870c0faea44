# Fine-tunes a Hugging Face model.
#   muonctl plan job.yaml           shows a sample with its targets, and what is cut
#   muonctl submit job.yaml --wait  trains it
# `muond --keys` prints every key. Relative paths start at this file.

model:
{model}
data:
  # Text, JSON Lines, JSON or Parquet: a file, folder, glob or list.
  train: input.txt
  tokenizer: {tokenizer}
{data}
training:
{training}  micro_batch_size: 1
  precision: fp32           # or bf16
  max_grad_norm: 1.0
{optimizer}
checkpoint:
  keep: 1
{keep_best}
resources:
  ranks: 1                  # any count up to the batch's size gives the same bits
