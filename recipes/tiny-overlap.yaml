description: tiny-grpo with the next batch generated while this one is trained on
defaults: [tiny-grpo, cluster/overlap]
