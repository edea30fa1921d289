"""The names of per-token columns. A column has one value for each of a trajectory's targets.

Packing carries any column without knowing it, so a new one needs only a producer and a loss that reads it.
"""

# From the data.
TURN_WEIGHTS = "turn_weights"  # absent where every turn's is 1

# From sampling.
SAMPLER_LOGPROBS = "sampler_logprobs"  # NaN where nobody recorded one
WEIGHT_VERSIONS = "weight_versions"  # steps that the sampling weights had been trained for; -1 if unknown

# From the algorithm.
ADVANTAGES = "advantages"
LOSS_WEIGHTS = "loss_weights"  # each target's share of its mini-batch's loss, so that any split is a plain sum
OLD_IS_SAMPLED = "old_is_sampled"  # where the old log-probs are the sampler's, and say nothing about the trainer

# From the trainer, before the step's first update.
OLD_LOGPROBS = "old_logprobs"  # absent while the weights are still the step's first
REFERENCE_LOGPROBS = "reference_logprobs"
TEACHER_LOGPROBS = "teacher_logprobs"
TEACHER_TOP_IDS = "teacher_top_ids"  # these two have `teacher.top_k` values for each target
TEACHER_TOP_LOGPROBS = "teacher_top_logprobs"

# From the model, in the update itself.
TOP_LOGPROBS = "top_logprobs"  # the policy's, of the teacher's top ids and then of all others together

# From packing.
ANSWER_INDEX = "answer_index"  # which answer of the micro-batch the token is in
