# Fine-tunes a Hugging Face model.
#   muonctl plan job.yaml           shows a sample with its targets, and what is cut
#   muonctl submit job.yaml --wait  trains it
# `muond --keys` prints every key. Relative paths start at this file.

model:
  from: MODEL
  # For LoRA, add this line, and take a rate near 1e-3 below:
  # lora: {rank: 8, alpha: 16}

data:
  # Text, JSON Lines, JSON or Parquet: a file, folder, glob or list.
  train: input.txt
  tokenizer: MODEL
  validation_fraction: 0.02 # the last fiftieth
  sequence_length: LENGTH

training:
  epochs: 3
  batch_size: 4             # sequences per step, over all ranks
  micro_batch_size: 1
  precision: fp32           # or bf16
  max_grad_norm: 1.0
  optimizer: muon
  muon:
    lr: 2e-4
    adjust_lr_fn: match_rms_adamw   # with this scale, Muon takes the rate that AdamW would
    weight_decay: 0
    schedule: &schedule {type: linear, warmup_ratio: 0.1}
  adamw: {lr: 2e-4, weight_decay: 0, schedule: *schedule}

checkpoint:
  keep: 1

resources:
  ranks: 1                  # up to 4 share this batch, with the same bits
