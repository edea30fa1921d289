description: tiny-grpo with generation running up to four steps ahead of training
defaults: [tiny-grpo, cluster/async]
