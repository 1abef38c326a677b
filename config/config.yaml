# The defaults are in halotune/settings/. A key added here changes a default for this checkout.
defaults:
  - defaults_of_settings
  - loss: null
  - model: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # A run has one folder, cache_dir/exp_name, so Hydra makes none of its own.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${cache_dir}/.sweeps
    subdir: .
  help:
    template: |
      halotune aligns a language model with demonstrations (SFT), pairs (DPO) or thumbs up and down (KTO).
      `halotune` and `python train.py` are the same program.

      Examples:
        halotune loss=kto model=smollm135m 'datasets=[sample]'
        halotune loss=kto model=llama7b 'datasets=[hh]'
        halotune loss=sft model=smollm135m 'datasets=[chats.jsonl]' n_epochs=3
        halotune loss=dpo model=hf model.name_or_path=Qwen/Qwen3-0.6B 'datasets=[pairs.jsonl]' loss.beta=0.2
        halotune mode=eval model.load_from=runs/NAME
        halotune mode=sample model.load_from=runs/NAME 'datasets=[prompts.txt]' n_samples=4
        halotune mode=label 'datasets=[samples.jsonl]' labeler.function=reward.py:score
        halotune mode=report 'runs=[NAME,OTHER]'

      Choices:
      $APP_CONFIG_GROUPS
      Settings, with their defaults (docs/settings.md says what each one means):
      $CONFIG
