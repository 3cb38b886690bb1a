"""The reference pages' tables of options: as flags, and as Python keywords."""

import re

from docs.generate_api.keywords import keyword_type
from docs.generate_api.markdown import table
from tomlm.cli.flags import Flag, flags_of
from tomlm.core.options import Options, Presentation, literal_choices
from tomlm.options import LoadOptions, RequestOptions

METAVARS = {int: "N", float: "X", bool: ""}


def with_flag_tables(page: str) -> str:
    """The page, with a fresh table in place of the one after each comment that asks for it."""
    for name, options in {"compile flags": LoadOptions, "request flags": RequestOptions}.items():
        comment = f"<!-- docs/generate_api writes this table of {name}. -->\n"
        before, after = page.split(comment)
        page = f"{before}{comment}{flag_table(options)}\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


def flag_table(options: type[Options]) -> str:
    flags, shown = flags_of(options), options.presentations()
    flag_names = {f"`{flag.option}`": f"`{flag.name}`" for flag in flags}
    rows = []
    for flag in flags:
        more = re.sub(r"`\w+`", lambda name: flag_names.get(name[0], name[0]), manual_text(shown[flag.option]))
        help = shown[flag.option].help
        of_the_flag = re.sub(r"--[a-z-]+", r"`\g<0>`", flag.help.removeprefix(help))
        rows.append((f"`{usage(options, flag)}`", f"{help} {more}".strip() + of_the_flag))
    return table(("Flag", "Meaning"), rows)


def keyword_table(*classes: type[Options]) -> str:
    rows = {}
    for options in classes:
        for name, shown in options.presentations().items():
            also = shown.other_names and f"Also called `{'`, `'.join(shown.other_names)}`."
            meaning = " ".join(filter(None, (shown.help, manual_text(shown), also)))
            rows[name] = (f"`{name}`", f"`{keyword_type(options, name)}`", meaning)
    return table(("Option", "Type", "Meaning"), list(rows.values()))


def usage(options: type[Options], flag: Flag) -> str:
    choices = "|".join(literal_choices(options.model_fields[flag.option].annotation))
    return f"{flag.name} {flag.metavar or choices or METAVARS.get(flag.type, 'TEXT')}".strip()


def manual_text(shown: Presentation) -> str:
    """An option's links start from docs/, and these tables are one folder below it."""
    return shown.manual.replace("](", "](../")
