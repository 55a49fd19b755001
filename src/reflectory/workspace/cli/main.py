"""The `reflectory` command. Each subcommand imports what it needs, so that help is instant."""

from pathlib import Path
from typing import Annotated

import typer

from reflectory.workspace import layout
from reflectory.workspace.commands import collect_garbage_rarely, user_errors

A_MODEL = "A folder, or in a workspace a model, a teacher, an arm or ARM-SEED."

app = typer.Typer(
    help="Post-train language models from failed attempts, policy shifts and hindsight.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


# How a data file is read
Column = Annotated[
    list[str] | None, typer.Option(help="Which column holds a field, as in question=Frage.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of an Excel workbook.")]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding, if it is not detected correctly.")
]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark: point or comma.")]
ChoiceAnswers = Annotated[
    str | None, typer.Option(help="How an answer names an option: text, from_0 or from_1.")
]


@app.command()
def init(
    folder: Annotated[
        Path | None, typer.Argument(help="The folder to make, or the workspace to update.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="The recipe to start from. With --update, unedited params are renewed from it."
        ),
    ] = None,
    update: Annotated[
        bool,
        typer.Option(
            "--update", help="Renew dvc.yaml, stages/, flows/ and the schema. Your edits are kept."
        ),
    ] = False,
    file: Annotated[
        str | None,
        typer.Option("--from", help="Your data. A recipe is written for it and for this machine."),
    ] = None,
    grader: Annotated[
        str | None, typer.Option(help="A grader's name or FILE.py:FUNCTION, for that data.")
    ] = None,
    column: Column = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    choice_answers: ChoiceAnswers = None,
) -> None:
    """Make a workspace in which `dvc repro` works at once."""
    from reflectory.workspace import scaffold

    options = {"encoding": encoding, "decimal": decimal, "choice_answers": choice_answers}
    options |= {"sheet": sheet, "grader": grader}
    if file is not None and (recipe or update):
        raise typer.BadParameter("--from writes a new recipe, so leave out --recipe and --update.")
    if file is None and (column or any(options.values())):
        raise typer.BadParameter("those options say how to read a file, so add --from FILE.")
    if update:
        messages = scaffold.update_workspace(folder or Path(), recipe)
        print(*messages, f"The workspace {folder or Path.cwd()} is ready.", sep="\n")
        return
    if folder is None:
        raise typer.BadParameter("name the folder to make, as in `reflectory init my-experiment`.")
    if file is None:
        scaffold.create_workspace(folder, recipe or "default")
    else:
        from reflectory.workspace.cli.previews import source_of
        from reflectory.workspace.first_recipe import Machine, recipe_for

        params, summary = recipe_for(source_of(file, column or [], options), folder, Machine.here())
        scaffold.create_workspace_with(folder, params)
        print(summary)
    print(f"The workspace {folder} is ready.")
    print("In it, edit params.yaml, then run `reflectory check` and `dvc repro`.")


@app.command()
def check() -> None:
    """Validate params.yaml, and estimate tokens, memory and disk. It loads no weights."""
    from reflectory.workspace.cli.estimates import describe_demands, describe_disk_need
    from reflectory.workspace.config.checks import check_recipe, require_readable_data
    from reflectory.workspace.template import require_current_pipeline

    require_current_pipeline()
    require_readable_data(recipe := check_recipe())
    print(f"{layout.PARAMS} is valid.")
    print(describe_demands(recipe), describe_disk_need(recipe), sep="\n")


@app.command()
def download(
    name: Annotated[str, typer.Argument(help="The data set: banking77.")],
    workspace: Annotated[
        Path | None, typer.Argument(help="The workspace's folder. By default, the current one.")
    ] = None,
    copies: Annotated[
        Path | None, typer.Option("--from", help="A folder that already holds the original files.")
    ] = None,
) -> None:
    """Get the public data that a built-in recipe reads."""
    from reflectory.workspace.cli.downloading import download_data

    download_data(name, workspace, copies)


@app.command()
def install_vllm() -> None:
    """Install vLLM in an environment of its own, for `backend: vllm`."""
    from reflectory.engine.vllm.installation import install

    print(f"vLLM is ready in {install()}.")


@app.command()
def methods(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the methods by what you have, with the evidence for each."""
    from reflectory.workspace.cli.listing import list_methods

    print(list_methods(as_json))


@app.command()
def problems(
    file: Annotated[str, typer.Argument(help="A file, or a pattern in quotes.")],
    column: Column = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    choice_answers: ChoiceAnswers = None,
) -> None:
    """Print the problems that curation reads from a file, as JSON Lines."""
    from reflectory.workspace.cli.previews import print_problems

    options = {"encoding": encoding, "decimal": decimal, "choice_answers": choice_answers}
    print_problems(file, column or [], options | {"sheet": sheet})


@app.command()
def grade(
    file: Path,
    grader: Annotated[
        str, typer.Option(help="A grader's name, FILE.py:FUNCTION, or its settings as JSON.")
    ] = "auto",
) -> None:
    """Grade JSON Lines that hold `answer` and `response`."""
    from reflectory.workspace.cli.previews import print_grades

    print_grades(file, grader)


@app.command()
def probe(
    arms: Annotated[
        list[str] | None, typer.Argument(help="The arms to probe. By default, all are.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Forecast whether each arm will beat its start, without training it in full."""
    from reflectory.workspace.cli.probing import print_probes

    print_probes(arms or [], as_json)


@app.command()
def results() -> None:
    """Print the verdict of the last run."""
    from reflectory.workspace.results import print_results

    print_results()


@app.command()
def compare(
    first: Annotated[str, typer.Argument(help="[WORKSPACE:]NAME[@COMMIT] of a model or an arm.")],
    second: Annotated[
        str, typer.Argument(help="The one to compare it with, written the same way.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether one model or arm beats another, also across workspaces and commits."""
    from reflectory.workspace.cli.comparing import print_comparison

    print_comparison(first, second, as_json)


@app.command()
def chat(
    model: Annotated[str, typer.Argument(help=A_MODEL)],
    alone: Annotated[bool, typer.Option("--alone", help="Leave its start out.")] = False,
    system: Annotated[
        str | None, typer.Option(help="A system prompt, in place of the saved one.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="At 0, decoding is greedy.")] = 0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 512,
) -> None:
    """Talk to a model, beside the one that it was trained from."""
    from reflectory.engine.generation.generator import Sampling
    from reflectory.workspace.cli.chatting import chat_with

    sampling = Sampling(temperature=temperature, max_new_tokens=max_new_tokens)
    chat_with(model, alone, system, sampling)


@app.command()
def merge(model: Annotated[str, typer.Argument(help=A_MODEL)], folder: Path) -> None:
    """Save an adapter and the model that it adapts as one whole model."""
    from reflectory.workspace.cli.trained_models import merge_adapter

    merge_adapter(model, folder)
    print(f"The merged model is in {folder}.")


@app.command()
def claims(
    into: Annotated[
        Path | None, typer.Option(help="A Markdown file to write the tables into.")
    ] = None,
    as_results: Annotated[
        bool,
        typer.Option(
            "--results", help="Give one table of results, which several recipes can fill."
        ),
    ] = False,
) -> None:
    """Print tables of the recipe's claims, its strategies, and how often its probes were right."""
    from reflectory.workspace.cli.publishing import publish_claims, publish_results

    (publish_results if as_results else publish_claims)(into)


@app.command()
def probe_score(
    workspaces: Annotated[
        list[Path] | None, typer.Argument(help="The workspaces to pool. By default, this one.")
    ] = None,
) -> None:
    """Print how often the probes were right, over one workspace or several."""
    from reflectory.workspace.cli.probing import print_probe_score

    print_probe_score(workspaces or [Path()])


@app.command()
def lineage(
    model: Annotated[str, typer.Argument(help="A model, a teacher, an arm, or ARM-SEED.")],
) -> None:
    """Show the data, teachers, mined files and code that made a model."""
    from reflectory.workspace.tracking.lineage import print_lineage

    print_lineage(model)


@app.command()
def sync() -> None:
    """Send MLflow whatever it has missed."""
    from reflectory.workspace.tracking.registry import sync_records

    print(sync_records())


@app.command()
def register(
    model: Annotated[str, typer.Argument(help="A model, a teacher, or ARM-SEED.")],
    name: Annotated[
        str | None, typer.Option(help="The name to register it under. By default, the arm's.")
    ] = None,
) -> None:
    """Put a model in MLflow's model registry."""
    from reflectory.workspace.tracking.registry import register_model

    print(register_model(model, name))


@app.command()
def fetch(
    uri: Annotated[str, typer.Argument(help="The model, as models:/NAME/VERSION.")], folder: Path
) -> None:
    """Copy a registered model into a folder that transformers loads."""
    from reflectory.workspace.tracking.registry import fetch_model

    fetch_model(uri, folder)
    print(f"{uri} is in {folder}.")


@app.command()
def clean(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")
    ] = False,
) -> None:
    """Free old checkpoints, and results that no recipe uses."""
    from reflectory.workspace.cli.cleaning import clean_workspace

    clean_workspace(dry_run)


@app.command()
def serve(
    prefect_port: int = 4200,
    mlflow_port: int = 5000,
) -> None:
    """Start the Prefect server, its deployments and the MLflow UI on this machine."""
    from reflectory.workspace.scheduling.servers import serve_workspace

    serve_workspace(prefect_port, mlflow_port)


@app.command()
def worker(pool: Annotated[str, typer.Argument(help="A Prefect work pool.")]) -> None:
    """Run a pool's stages in this clone. Its params.yaml and dvc.lock get overwritten."""
    from reflectory.workspace.scheduling.servers import become_worker

    become_worker(pool)


def main() -> None:
    collect_garbage_rarely()
    with user_errors():
        app()
