"""Sources decide where a study's trials come from. Their interface is `hpd.model.study.Source`."""
