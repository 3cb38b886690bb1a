"""Output that must match a schema, a pattern or a list of choices. Usage: structured_output.py [MODEL]"""

import sys

from pydantic import BaseModel, ConfigDict, Field

import tomlm


class City(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=20)
    founded: int = Field(ge=-3000, le=2100)
    is_capital: bool


with tomlm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as model:

    def ask(question: str, **form: object) -> str:
        return model.chat([{"role": "user", "content": question}], temperature=0, **form).text

    print(City.model_validate_json(ask("Describe Lisbon in JSON.", json_schema=City)).model_dump_json())
    print(ask("On what date did people first land on the Moon?", regex=r"[0-9]{4}-[0-9]{2}-[0-9]{2}"))
    print(ask("Is the sea salty?", choices=["Yes", "No"]))
