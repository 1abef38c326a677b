# The versions that are tested together. This is their one source: scripts/setup.sh reads the pins from here.
#
#   micromamba create -f environment.yaml      (or: conda env create -f environment.yaml)
#
# flash-attn is optional, and is compiled against the installed torch and CUDA, so it comes afterwards:
#
#   pip install --no-build-isolation flash-attn==2.8.3.post2
name: halotune
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - accelerate==1.16.0
      - bitsandbytes==0.51.0
      - datasets==5.3.0
      - deepspeed==0.20.4
      - filelock==4.7.0
      - httpx2==2.18.5
      - hydra-core==1.3.8
      - jinja2==3.1.6
      - nltk==3.10.4
      - numpy==2.6.0
      - openai==3.80.0
      - openpyxl==3.1.5
      - packaging==26.4
      - peft==0.22.0
      - psutil==7.2.2
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rouge-score==0.1.2
      - sacrebleu==2.6.0
      - safetensors==0.8.0
      - scipy==1.18.1
      - torch==2.16.0
      - tqdm==4.70.2
      - transformers==5.27.1
      - wandb==0.32.0
      - xxhash==4.1.0
      - -e .
