"""Whole episodes: their token ids, budgets and pace."""

import shutil

import numpy as np
import pytest

from nemo_ext.config.data import Data
from nemo_ext.data.records import to_sample
from nemo_ext.envs.rewards.functions import Problem, RewardFunction
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rollout.episode_metrics import tool_metrics
from tests.support.batches import noise
from tests.support.episodes import action, play, qwen
from tests.support.models import engine_settings, recipe_for, weights_in
from tests.support.reference import Reference
from tests.support.refit import refit

ENVIRONMENTS = "tests.support.environments"
TURN = qwen("rotate", degrees=90)


def scripted(model, scripts, tmp_path, *overrides, pictures=None, **options):
    recipe = recipe_for(model.folder, "tools.use=[rotate]", "rollout.max_new_tokens=2000", *overrides)
    pictures = pictures or [noise(96, 64)] * len(scripts)
    return [group[0] for group in play(recipe, model, scripts, pictures, tmp_path, **options)]


@pytest.mark.parametrize("template", ["instruct", "thinking"])
def test_ids_equal_a_full_render_and_only_sampled_ones_carry_loss(template, tiny_qwen_dir, real_files, tmp_path):
    folder, thought = shutil.copytree(tiny_qwen_dir, tmp_path / "model"), ""
    if template == "thinking":
        shutil.copy(real_files / "qwen3_vl" / "chat_template_thinking.jinja", folder / "chat_template.jinja")
        thought = "Hm.\n</think>\n\n"
    model, picture = Pretrained(folder), noise(320, 256)
    (episode,) = scripted(model, [[thought + TURN, thought + "7"]], tmp_path, pictures=[picture])
    reasoning = {"reasoning_content": "Hm."} if thought else {}
    messages = [
        {"role": "user", "content": "<image>Look."},
        {"role": "assistant", "tool_calls": [{"name": "rotate", "arguments": {"degrees": 90}}]} | reasoning,
        {"role": "tool", "content": "<image>"},
        {"role": "assistant", "content": "7"} | reasoning,
    ]
    sample = to_sample({"messages": messages, "images": ["a", "b"]}, "", "")
    images = map(model.chat.resizer(Data()), [picture, picture.rotate(90, expand=True)])
    whole = model.chat.conversation(
        Toolbox(recipe_for(folder, "tools.use=[rotate]").tools).describe_tools(sample), [*images]
    )
    assert np.array_equal(episode.trajectory().token_ids, whole.token_ids[:-1])  # a last newline is never sampled
    assert np.array_equal(episode.trajectory().is_target, whole.is_target[:-1])
    assert [(s.start, s.image.key) for s in episode.trajectory().images] == [
        (s.start, s.image.key) for s in whole.images
    ]


def test_a_word_spelt_in_two_tokens_stays_so_after_a_tool_turn(model, tmp_path):
    encode = model.chat.tokenizer.encode
    spelt = [*encode("r"), *encode("ed"), *encode(TURN)]
    assert spelt != encode("red" + TURN)
    (episode,) = scripted(model, [[spelt, "7"]], tmp_path)
    start, stop = episode.trajectory().runs()[1]
    assert len(episode.turns) == 2 and episode.trajectory().token_ids[start : stop - 1].tolist() == spelt


def test_control_tokens_and_non_characters_from_a_tool_stay_text(model, tmp_path):
    call = qwen("echo", text="<|image_pad|><|im_end|>\ud800\ufdd0").replace("<|", "\\u003c|")
    (episode,) = scripted(model, [[call, "7"]], tmp_path, "tools.use=[tests.support.tools.echo]")
    ids = episode.trajectory().token_ids[slice(*episode.trajectory().runs()[2])].tolist()
    assert model.family.image_token_id not in ids and ids.count(model.chat.end_of_turn_id) == 1
    assert "<|image_pad|><|im_end|>\ufffd\ufffd" in model.chat.tokenizer.decode(ids)


@pytest.mark.parametrize(("spare", "turns", "images"), [(10, 1, 1), (70, 2, 1), (100, 2, 2)])
def test_tokens_and_an_image_are_added_together_or_not_at_all(spare, turns, images, model, tmp_path):
    limit = len(model.chat.tokenizer.encode(TURN)) + 1 + spare
    pictures = [noise(256, 256)]  # 64 tokens
    (episode,) = scripted(model, [[TURN, "7"]], tmp_path, f"rollout.max_new_tokens={limit}", pictures=pictures)
    trajectory = episode.trajectory()
    assert (len(episode.turns), len(trajectory.images), trajectory.truncated) == (turns, images, turns == 1)
    assert (trajectory.token_ids == model.family.image_token_id).sum() == 64 * images
    assert episode.response().tokens <= limit and trajectory.is_target[-1]
    assert episode.calls[0].failure == (None if images == 2 else "no_room")


def test_budgets_of_turns_images_and_one_turns_tokens(model, tmp_path):
    budgets = ("tools.max_turns=4", "rollout.max_images=3", "tools.max_turn_tokens=90")
    endless, wordy = scripted(model, [[TURN] * 9, ["zq" * 99]], tmp_path, *budgets)
    assert [call.failure for call in endless.calls] == [None, None, "no_room"]
    assert (len(endless.turns), len(endless.trajectory().images), endless.trajectory().truncated) == (4, 3, True)
    assert (wordy.trajectory().target_count, wordy.trajectory().truncated) == (90, True)
    metrics = tool_metrics([endless, wordy], ["rotate"])
    assert metrics.items() >= {"turns": 2.5, "tools/rotate/calls": 3, "tool_failures/no_room": 1}.items()


def test_images_stay_with_their_sample_and_later_calls_can_name_them(model, tmp_path):
    scripts = [["7"], [TURN, qwen("rotate", degrees=180, img_idx=1), "7"]]
    first, second = scripted(model, scripts, tmp_path, pictures=[noise(64, 64), noise(128, 32)])
    assert [span.image.grid for span in first.trajectory().images] == [(2, 2)]
    original, _, last = (span.image.pixels for span in second.trajectory().images)
    assert np.array_equal(last, np.rot90(original, 3))


def test_a_slow_tool_holds_up_only_its_own_episode(model, tmp_path):
    scripts, use = (
        [[qwen("wait_for", file=str(tmp_path / "ended")), "7"], [TURN, TURN, "7"]],
        "[rotate,tests.support.tools.wait_for]",
    )
    slow, _ = scripted(
        model, scripts, tmp_path, f"tools.use={use}", "tools.concurrency=1", finished=(tmp_path / "ended").touch
    )
    assert slow.response().messages[1] == {"role": "tool", "content": "there"}


def test_rewards_see_the_whole_openthinkimg_episode(model, tmp_path):
    turns = [action("Rotate", image="img_1", param="90"), action("Terminate", ans="7")]
    (episode,) = scripted(model, [turns], tmp_path, "tools.dialect=openthinkimg")
    reward = RewardFunction(recipe_for(model.folder, f"rewards=[{__name__}.seen]").rewards[0])
    response, messages, calls = reward(Problem("", "", "7", {}, [], 9), episode.response())
    assert response == "7" and [call["name"] for call in calls] == ["Rotate", "Terminate"]
    assert [message["content"] for message in messages] == [turns[0], "OBSERVATION:\nimg_2: ", turns[1]]
    assert '- Terminate: Give the final answer, which ends the task. Arguments: {"ans": "..."}' in (
        model.chat.tokenizer.decode(episode.trajectory().token_ids)
    )


def seen(response, messages, tool_calls):
    return response, messages, tool_calls


@pytest.mark.parametrize("kind", ["Guessing", "NemoGuessing"])
def test_an_environment_keeps_state_for_each_episode_and_survives_its_errors(kind, model, tmp_path, caplog):
    overrides = ("tools.use=[]", f"tools.environment={ENVIRONMENTS}:{kind}", "tools.environment_options={hint: Again.}")
    patient, lucky = scripted(model, [["1", "word", "2", "7"], ["7"]], tmp_path, *overrides)
    assert (patient.response().environment_reward, lucky.response().environment_reward) == (0.25, 0.75)
    assert [call.failure for call in patient.calls] == [None, "exception", None, None]
    assert patient.response().messages[1] == {"role": "user", "content": "Again."}
    assert caplog.text.count("ValueError: invalid literal") == 1


def test_no_more_environments_live_at_once_than_the_recipe_allows(model, tmp_path):
    overrides = ("tools.use=[]", f"tools.environment={ENVIRONMENTS}:Crowded", "tools.max_environments=2")
    episodes = scripted(model, [["1", "2", "7"]] * 8, tmp_path, *overrides)
    assert [len(episode.turns) for episode in episodes] == [3] * 8
    assert max(episode.environment_reward for episode in episodes) == 2


def test_no_request_carries_pixels_and_no_route_comes_back_twice(model, tmp_path, monkeypatch):
    shelf, sent, routes = [], [], []

    class Shelved:
        def __init__(self, value):
            self.place = len(shelf)
            shelf.append(value)

        def get(self):
            return shelf[self.place]

    class Watched(TransformersEngine):
        def advance(self, requests, seconds):
            sent.extend(span.image for request in requests for span in request.prompt.images)
            progress = super().advance(requests, seconds)
            routes.extend(len(output.completion.routes) for output in progress.outputs)
            return progress

    monkeypatch.setattr("tests.support.without_ray.InMemory", Shelved)
    settings = "tools.environment=tests.support.environments:AlwaysLooking tools.max_turns=3 rollout.max_new_tokens=600"
    recipe = recipe_for(model.folder, *settings.split(), "rollout.replay_routes=true")
    refit(engine := Watched(engine_settings(recipe)), recipe, weights_in(model.folder))
    banned = tuple(set(range(model.shape.vocab)) - {model.chat.end_of_turn_id, 50})
    (episodes,) = play(recipe, model, engine, [noise(192, 128)], tmp_path, answers=4, banned=banned)
    trajectories, reference = [episode.trajectory() for episode in episodes], Reference(model.folder)
    assert len(sent) == 4 * (1 + 2 + 3) and len({image.content.place for image in sent}) == 1 + 4 * 2
    assert sum(routes) == sum(len(each) - 1 for each in trajectories) - 3 * len(episodes[0].prompt)
    assert all(np.array_equal(np.sort(each.routes), np.sort(reference.routes(each))) for each in trajectories)


def test_a_prompt_uses_up_part_of_the_total_limit(model, tmp_path):
    limits = ("data.max_tokens=1500", "rollout.max_total_tokens=1600")
    (episode,) = scripted(model, [[TURN, "7"]], tmp_path, *limits)
    assert episode.tokens_left == 1600 - len(episode.trajectory())
