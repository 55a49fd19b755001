"""Banking77's customer messages, as a task of routing them to eight teams.

The messages and their intents are by Casanueva et al. 2020 (PolyAI), under CC BY 4.0.
"""

import csv
import io
from pathlib import Path

from reflectory.seeding import derive_seed

NAME = "banking77"
FOLDER = Path("data") / NAME  # in a workspace
CREDIT = "Banking77 is by Casanueva et al. 2020 (PolyAI), under the licence CC BY 4.0."
URL = (
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/"
    "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
)
# SHA-256 of each file with LF as its line ends, since git may change those in a clone.
HASHES = {
    "train.csv": "c13c6d140f3072e184179261fe8204a9094b9fa3b021bcc4ddb3174ee36eea83",
    "test.csv": "e10f6bc95fe4e3eb5e8060f60f09aee8b17d03f23ce0047d9511e8003c26c808",
}

# Of the 77 intents, these 31 each belong plainly to one team.
TEAMS = {
    "delivery": ("card_arrival", "card_delivery_estimate", "order_physical_card"),
    "pin": ("change_pin", "passcode_forgotten", "pin_blocked"),
    "transfer": (
        *("cancel_transfer", "declined_transfer", "failed_transfer", "pending_transfer"),
        "transfer_timing",
    ),
    "cash": (
        *("atm_support", "card_swallowed", "declined_cash_withdrawal", "pending_cash_withdrawal"),
        "wrong_amount_of_cash_received",
    ),
    "identity": ("unable_to_verify_identity", "verify_my_identity", "why_verify_identity"),
    "exchange": ("exchange_charge", "exchange_rate", "exchange_via_app", "fiat_currency_support"),
    "refund": (
        *("Refund_not_showing_up", "request_refund", "reverted_card_payment?"),
        "transaction_charged_twice",
    ),
    "fraud": (
        *("card_payment_not_recognised", "compromised_card", "lost_or_stolen_card"),
        "lost_or_stolen_phone",
    ),
}


def routed_rows(original: str) -> list[tuple[str, str, str]]:
    """Each message of those intents, with its team and its intent. The order is seeded."""
    owners = {intent: team for team, intents in TEAMS.items() for intent in intents}
    _, *labelled = csv.reader(io.StringIO(original))
    rows = [(text.strip(), owners[intent], intent) for text, intent in labelled if intent in owners]
    return sorted(rows, key=lambda row: derive_seed(NAME, *row))


def as_csv(rows: list[tuple[str, str, str]]) -> str:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([("question", "answer", "intent"), *rows])
    return table.getvalue()
