# APPO on the NetHack Challenge with CDGPT5. Every value is the schema's default: see them all with
#   python -m elasticrl.experiment --cfg
env:
  name: challenge
