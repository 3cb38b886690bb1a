"""Route support tickets: typed values with probabilities, and no generated text. Usage: decide.py [MODEL]"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import tomlm


class Ticket(BaseModel):
    team: Literal["billing", "shipping", "technical"] = Field(description="Who should handle the ticket.")
    refund: bool = Field(description="Whether the customer asks for money back.")
    products: list[Literal["phone", "laptop", "camera"]] = Field(description="The products named.", min_length=1)


TEXTS = ["You charged me twice for my laptop. I want my money back.", "My phone restarts whenever I plug it in."]
REFUNDS_GO_TO_BILLING = tomlm.Implies(when={"refund": True}, then={"team": "billing"})

with tomlm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    for decision in model.decide_many(Ticket, TEXTS, constraints=[REFUNDS_GO_TO_BILLING]):
        print(decision.value.model_dump_json())
        print({team: round(chance, 2) for team, chance in decision.fields["team"].probabilities.items()})
