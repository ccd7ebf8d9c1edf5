site_name: jumpflow
theme:
  font: false
nav:
  - index.md
  - Worked examples: [examples/dosing.md, examples/equations.md, examples/process.md, examples/glucose.md, examples/classification.md]
  - Load your data: [tables.md, event-tables.md, times.md, files.md, mappings.md, limits.md]
  - Fit and check a model: [models.md, drug-models.md, state-space.md, evaluation.md, extending.md, scaling.md]
  - Predict and decide: [forecasting.md, what-ifs.md, simulation.md, planning.md, smoothing.md]
  - Share and deploy: [serving.md, tracking.md]
  - Measurements: [accuracy.md, speed.md, reproducing.md]
  - reference.md
  - architecture.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_source: false, show_root_heading: true, show_root_full_path: false, heading_level: 3, show_bases: false}
