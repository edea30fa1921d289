"""The runs whose files a release wrote. Their paths start at the folder that holds those files."""

COMMON = (
    "model.path=model data.train=rows.jsonl data.validation=rows.jsonl rewards=[nemo_ext.demo.rewards:arbitrary] "
    "run.steps=4 algorithm.prompts_per_step=3 algorithm.group_size=3 rollout.max_new_tokens=4 train.lr=1e-3 "
    "train.eps=1e-6 checkpoint.every=2 checkpoint.keep_last=2 checkpoint.keep_best=false monitor.tensorboard=false"
).split()

RUNS = {
    "spo": ["tiny-spo", *COMMON, "run.dir=spo", "algorithm.spo_first_samples=2"],
    "in-flight": ["tiny-overlap", *COMMON, "run.dir=in-flight", "rollout.replay_routes=true"],
    "lora": ["tiny-lora", *COMMON, "run.dir=lora", "model.lora.rank=2", "rollout.save=true", "algorithm.kl_coef=0.01"],
}
