description: SFT of a tiny random model on a CPU, on the demo's right answers; makes the teacher of tiny-distill
defaults: [tiny-sft]
run:
  steps: 120
data:
  train: demo:solved
train:
  lr: 1e-3
