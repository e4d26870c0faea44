# Two tasks over shared parameters, under blocks pasted from a DeePMD-kit input:
#   python examples/exported/potential.py
#   muonctl submit examples/exported/potential.yaml --wait
model: {type: exported, from: made/potential}
data:
  tasks:
    - {name: tight, train: made/tight.safetensors, weight: 0.75}
    - {name: loose, train: made/loose.safetensors, weight: 0.25}
  validation_fraction: 0.1
training: {steps: 300, batch_size: 12}
resources: {ranks: 2, device: cpu}

"optimizer": {"type": "HybridMuon", "weight_decay": 0.001}
"learning_rate": {"type": "cosine", "start_lr": 0.01, "stop_lr": 1e-5}
