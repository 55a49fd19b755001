from statistics import fmean

import pytest

from reflectory.tasks.environments.crafting import NOTHING
from reflectory.tasks.synthetic.crafting_corpus import OTHER_SKILL, SKILL, CraftingCorpus


def failed_turns(opening, **settings):
    examples = CraftingCorpus(task="crafting", quality=0.3, **settings).examples(1600, 0)
    asked = (example for example in examples if example.question.startswith(opening))
    return fmean(seen == NOTHING for example in asked for seen in example.dialogue[1::2])


def test_the_skill_cures_as_much_as_it_is_meant_to():
    unadvised = failed_turns("have")
    assert failed_turns(SKILL) == 0
    assert 0.15 < failed_turns(SKILL, advised_quality=0.7) < 0.3 < 0.5 < unadvised
    assert failed_turns(OTHER_SKILL, advised_quality=0.7) == pytest.approx(unadvised, abs=0.08)
