description: SFT of a tiny random model on a CPU; teaches the answer format of the video task
defaults: [tiny-sft]
model:
  path: demo:fades-random
data:
  train: demo:fades-format
