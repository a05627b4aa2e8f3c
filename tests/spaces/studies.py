"""Makes specs from a few lines of YAML."""

import yaml

from hpctl.studyfile import load_mapping


def spec_of(parameters, **keys):
    if isinstance(parameters, str):
        parameters = yaml.safe_load(parameters)
    study = {"command": "t", "metric": "loss", "seed": 0, "parameters": parameters, **keys}
    return load_mapping(study).spec
