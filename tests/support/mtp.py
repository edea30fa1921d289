"""A reference for Qwen3.5's multi-token prediction head, which runs one whole sequence at a time, as vLLM defines it.

transformers has no such head, so this one is put together from its decoder layer, and reads the files by itself.
"""

import copy

import torch
from torch import nn

from tests.support.models import weights_in
from tests.support.reference import Reference


class ReferenceHead(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self._policy = Reference(folder)
        decoder = self._policy.model.get_decoder()
        self.layers = nn.ModuleList(
            [copy.deepcopy(next(each for each in decoder.layers if hasattr(each, "self_attn")))]
        )
        self.fc = nn.Linear(2 * decoder.config.hidden_size, decoder.config.hidden_size, bias=False)
        self.norm, self.pre_fc_norm_hidden, self.pre_fc_norm_embedding = (copy.deepcopy(decoder.norm) for _ in range(3))
        stored = {name[4:]: tensor for name, tensor in weights_in(folder).items() if name.startswith("mtp.")}
        if count := getattr(decoder.config, "num_experts", 0):
            experts = "layers.0.mlp.experts"
            gate, up, down = (
                torch.stack([stored.pop(f"{experts}.{index}.{part}_proj.weight") for index in range(count)])
                for part in ("gate", "up", "down")
            )
            stored |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}
        self.load_state_dict(stored)

    def logits(self, trajectory):
        """Returns logits whose row i is the guess at token i + 2, from the decoder's output at i and token i + 1."""
        decoder, seen = self._policy.model.get_decoder(), {}
        with (
            decoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.update(embeddings=inputs[0])),
            decoder.norm.register_forward_hook(lambda _, __, output: seen.update(hidden=output)),
            torch.no_grad(),
        ):
            self._policy.logits(trajectory)
        halves = [
            self.pre_fc_norm_embedding(seen["embeddings"][:, 1:]),
            self.pre_fc_norm_hidden(seen["hidden"][:, :-1]),
        ]
        hidden, length = self.fc(torch.cat(halves, dim=-1)), len(trajectory) - 1
        angles = decoder.rotary_emb(hidden, torch.arange(length).expand(3, 1, length))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        hidden = self.norm(self.layers[0](hidden, position_embeddings=angles, attention_mask=mask))
        return hidden[0] @ self._policy.model.lm_head.weight.detach().T

    def cross_entropy(self, trajectories, temperature, banned):
        """Returns the mean loss and accuracy at the targets, and the loss's gradients in the weight table's layout."""
        losses, is_right = [], []
        for trajectory in trajectories:
            places = torch.tensor(trajectory.is_target).nonzero()[:, 0]
            places = places[places > 1]
            logits, ids = self.logits(trajectory)[places - 2] / temperature, torch.tensor(trajectory.token_ids)[places]
            logits[:, list(banned)] = -torch.inf
            losses.append(nn.functional.cross_entropy(logits, ids, reduction="none"))
            is_right.append(logits.argmax(1) == ids)
        loss = torch.cat(losses).mean()
        self.zero_grad()
        loss.backward()
        gradients = {
            f"mtp.{name}": each.grad.mT if each.ndim == 3 else each.grad for name, each in self.named_parameters()
        }
        return loss.item(), torch.cat(is_right).float().mean().item(), gradients
