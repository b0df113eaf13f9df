"""`node models list` and `node models import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from node.cli.options import Config

app = Typer(help="List the models, or import a site's nnU-Net.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_models(config: Config = None) -> None:
    """List each model and the profiles that use it."""
    from node.cli.console import print_table
    from node.core.settings import load_settings
    from node.pipeline.runner import load_validated_profiles
    from node.segmentation.liver_segments.spec import is_liver_segments_model, read_liver_segments_spec
    from node.segmentation.model_spec import find_model_directory, list_model_directories, read_model_spec

    settings = load_settings(config)
    profiles = load_validated_profiles(settings.profiles_dir, settings.models_dir)
    installed_names = {directory.name for directory in list_model_directories(settings.models_dir)}
    rows = []
    for name in sorted(installed_names.union(*(profile.model_names for profile in profiles))):
        model_directory = find_model_directory(name, settings.models_dir)
        if is_liver_segments_model(model_directory):
            release = read_liver_segments_spec(model_directory).release
            rows.append((name, release, "vnet", "liver segments I to VIII", "", model_directory))
            continue
        spec = read_model_spec(model_directory)
        profile_names = ", ".join(profile.name for profile in profiles if name in profile.model_names)
        organs = ", ".join(spec.organs)
        rows.append((name, spec.release, spec.network.architecture, organs, profile_names, model_directory))
    print_table(["Name", "Release", "Architecture", "Organs", "Profiles", "Directory"], rows)


@app.command("import")
def import_model(
    results_directory: Annotated[
        Path, Argument(metavar="RESULTS", help="The nnU-Net v2 directory with plans.json and fold_*.")
    ],
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="The model directory to write.")],
    label_mappings: Annotated[
        list[str],
        Option("--label", metavar="LABEL=ORGAN", help="Map a label to an organ, such as 2=right_kidney. Repeatable."),
    ],
    orientation: Annotated[
        str, Option("--orientation", metavar="LPS", help="The axis codes of the training files (aff2axcodes).")
    ],
    version: Annotated[str, Option("--version", help="The model version shown in every report.")] = "1",
) -> None:
    """Convert an nnU-Net v2 results directory to a model directory."""
    from node.segmentation.nnunet_import import import_nnunet

    spec = import_nnunet(results_directory, output_directory, label_mappings, orientation, version)
    print(
        f"Wrote {output_directory}: {spec.name} {spec.release}, for {', '.join(spec.organs)}. "
        "Score it with `node evaluate`."
    )
