"""The offline stages whose policy writes text."""

from collections.abc import Sequence

from torch import Tensor

from lit_rlhf.algorithms.balancing import require_routers, router_loss, track_routing
from lit_rlhf.algorithms.offline import OfflineModule
from lit_rlhf.data.prompt_module import PromptDataModule
from lit_rlhf.experience import Batch
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.zero import finish_prefetch
from lit_rlhf.types import Sampling, changed_sampling


class TextModule(OfflineModule):
    router_aux_loss_coef = 0.0

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)

    def _policy_pass(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The (T,) log-probs, and this micro-batch's share of any router loss."""
        output = self.policy.routed(batch)
        track_routing(self, batch, output)
        return output.logprobs, (batch.weights * router_loss(output, self.router_aux_loss_coef)).sum()

    def generate(self, prompts: Sequence[object], *, sampling: Sampling | None = None, seed: int = 0) -> list[str]:
        """One completion for each prompt, formatted as the training examples were.

        Args:
            prompts: Strings, lists of messages, or rows.
            sampling: How to draw. By default, `Sampling()`.
            seed: Another one gives other samples.
        """
        self.build()
        collector = Collector(
            self.networks,
            None,
            sampling=changed_sampling("sampling", Sampling(), sampling),
            group_size=1,
            heartbeat=self.heartbeat,
            context=self.autocast,
            defaults=self._defaults,
        )
        room = self.networks.prompt_room(collector.sampling.token_limit)
        data = PromptDataModule(**self.prompt_format)
        rendered = data.render(prompts, self.tokenizer, room=room, processor=self.networks.processor)
        if not rendered:
            return []
        with self.heartbeat.no_sync():  # users call this on one rank
            if not self._is_running:
                self.to(self.device)  # the networks may have loaded after the module was moved
            self.choose_paths()
            finish_prefetch(self.attached_trainer)
            collector.choose_paths(Ranks(device=self.device))
            groups = collector.roll_out(rendered, key=(self.seed, "generate", seed), scored=False)
        return [group[0].text for group in groups]
