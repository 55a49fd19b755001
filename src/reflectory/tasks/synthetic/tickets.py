"""The built-in generator of short messages to a shop, each with the team that it is for."""

from reflectory.seeding import random_stream
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.records import ITEMS

COLOURS = ("red", "blue", "green", "black", "white", "grey", "yellow", "brown", "pink", "silver")
# Test messages have these wordings too, with other goods. A model has to learn who handles what.
WORDINGS = {
    "delivery": """
        Where is my {}? | The courier never brought my {}. | I was out when the {} came.
        Can the {} go to my office? | How long until the {} gets here? | My {} is stuck in customs.
        Tracking for my {} has not moved. | Leave the {} with a neighbour. | My {} is a week late.
        The {} went to my old street. | Which day will the {} come? | I need the {} by Friday.
        Has my {} left your warehouse? | The driver took the {} back.
    """,
    "returns": """
        I no longer want the {}. | Can I send the {} back? | The {} is too big for me.
        I changed my mind about the {}. | Please swap the {} for another. | I dislike the {}.
        The {} was an unwanted gift. | I bought the {} by mistake. | The {} looked nicer online.
        Will you collect the unused {}? | I already own a {}. | The {} does not suit my room.
        I need a label to post the {}. | Take the {} away, please.
    """,
    "billing": """
        I paid twice for the {}. | My card was declined for the {}. | Send a receipt for the {}.
        The tax on the {} is wrong. | Can I pay monthly for the {}? | The {} cost more than shown.
        My bank lists two sums for the {}. | Put my firm on the {} invoice. | Is the {} paid for?
        I still owe you for the {}. | Do you take cheques for the {}? | Why the fee on my {}?
        The money for the {} bounced. | Charge the {} to another card.
    """,
    "repairs": """
        My {} has a crack. | The {} stopped working. | A screw fell out of the {}.
        Can you fix my {}? | The {} is coming apart. | My {} makes an odd noise.
        Is my worn {} under warranty? | The {} has begun to rust. | I dropped my {} and bent it.
        I need a spare part for the {}. | The paint on my {} is peeling. | My {} leaks.
        The handle came off the {}. | My dog chewed the {}.
    """,
    "stock": """
        Do you have the {}? | When is the {} back? | The {} is sold out.
        Which branch has a {}? | How many of the {} are left? | Has the {} been discontinued?
        Tell me when a {} is available. | Can you reserve a {}? | The shelf for the {} was empty.
        Will you make the {} again? | Is there a waiting list for the {}? | I cannot find a {}.
        Could you supply fifty of the {}? | Is that your last {}?
    """,
    "offers": """
        Is the {} on sale? | My coupon fails on the {}. | Do students pay less for the {}?
        The {} is cheaper elsewhere. | Can I spend points on the {}? | Any deal on the {}?
        Will the {} be reduced soon? | Is a second {} free? | Your advert had the {} at half price.
        Does my voucher cover the {}? | I missed the discount on the {}. | Is the {} in a bundle?
        Have you a code for the {}? | Do members save on the {}?
    """,
    "advice": """
        How do I clean the {}? | What is the {} made of? | How heavy is the {}?
        Can the {} stay outdoors? | Which way up does the {} go? | Is there a manual for the {}?
        Would the {} suit a student? | How should I store the {}? | Which {} do you recommend?
        How wide is the {}? | How do I put the {} together? | Can the {} be recycled?
        Where was the {} made? | What goes well with the {}?
    """,
    "safety": """
        The {} cut my finger. | Smoke came from the {}. | My child swallowed a bit of the {}.
        The {} gave me a rash. | Has the {} been recalled? | The {} caught fire.
        I got a shock from the {}. | Fumes from the {} made me ill. | The {} fell on my son.
        Is the {} toxic? | The {} burnt my hand. | I went to hospital over the {}.
        The {} could choke a baby. | Someone may get hurt by the {}.
    """,
}


def generate_tickets(problems: int, seed: int, for_test: bool) -> list[Problem]:
    return [_ticket(seed, for_test, number) for number in range(problems)]


def _ticket(seed: int, for_test: bool, number: int) -> Problem:
    random = random_stream("tickets", seed, for_test, number)
    team = str(random.choice([*WORDINGS]))
    wording = str(random.choice(WORDINGS[team].strip().replace("\n", "|").split("|"))).strip()
    goods = f"{random.choice(COLOURS)} {random.choice(ITEMS[for_test])}"
    return Problem(wording.format(goods), team, team)
