# Every device holds the whole model.
trainer:
  strategy: ddp
