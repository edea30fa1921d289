description: SFT on tool traces that mostly zoom on one corner, whatever is asked; the warm-up of tiny-agent
defaults: [tiny-tools-sft]
data:
  train: demo:corners-habit-traces
