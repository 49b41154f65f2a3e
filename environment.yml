# From this folder: conda env create -f environment.yml && conda activate privtune
name: privtune
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      # Everything else comes from pip, at the tested versions: conda-forge's SMAC is older and searches differently.
      - --constraint constraints.txt
      - --editable .[test]
