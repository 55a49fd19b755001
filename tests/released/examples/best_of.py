from functools import partial

from reflectory.api import Method, Objective, PolicyGradient, ScorerName, Signal, View


class BestOf(Method):
    """Reinforce the best attempts of each group, and stay near a teacher."""

    teacher: ScorerName  # checked against params.yaml, and made before this arm
    rollouts: int = 8
    pull: float = 0.1

    def objective(self, setup):
        teacher = View(setup.resources.model(self.teacher))
        terms = PolicyGradient(self.advantage), partial(self.stay_near, teacher)
        return Objective(setup.answered_problems(self.name), terms, self.rollouts)

    def advantage(self, batch):
        rewards, chosen = [t.reward for t in batch.trajectories], {}
        for rows in batch.groups:
            best = max(rewards[row] for row in rows)
            chosen |= {row: float(rewards[row] == best > 0) for row in rows}
        return batch.spread([chosen[row] for row in range(len(rewards))])  # to every token

    def stay_near(self, teacher, batch):
        scores = batch.scores(teacher)

        def loss(policy, at):  # for some of the batch's positions at a time
            return (policy.logprobs.exp() * (policy.logprobs - scores.at(at).logprobs)).sum(-1)

        return Signal("near", loss, batch.mask, weight=self.pull, teacher=scores.at)
