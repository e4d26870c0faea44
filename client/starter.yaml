# A very small Llama, trained on a text's bytes in some seconds.
#   muonctl plan job.yaml           shows what it would do
#   muonctl submit job.yaml --wait  trains it
# `muond --keys` prints every key. Relative paths start at this file.

model:
  # The keys of a Hugging Face config.json. To fine-tune, give only `from: FOLDER`.
  type: llama
  vocab_size: 256           # one token per byte
  hidden_size: 64
  intermediate_size: 192
  num_hidden_layers: 2
  num_attention_heads: 4

data:
  # A file, folder, glob or list: text, or token files.
  train: input.txt
  validation_fraction: 0.1  # the last tenth
  sequence_length: 64

training:
  steps: 200
  batch_size: 12            # sequences per step, over all ranks
  micro_batch_size: 4       # three micro-batches, so up to three ranks share the work
  seed: 1
  precision: fp32           # or bf16
  max_grad_norm: 1.0
  optimizer: muon           # hidden matrices take Muon, the rest AdamW; or adamw for all
  muon:
    preset: torch           # or deepmd, burn, dion
    lr: 0.02
    schedule: {type: cosine, warmup_steps: 20}
  adamw:
    lr: 3e-3
    schedule: {type: cosine, warmup_steps: 20}

checkpoint:
  every: 100                # steps
  keep: 3

resources:
  ranks: 1                  # any count gives the same bits, and a resume may change it
  device: auto              # cpu or cuda
