apiVersion: v2
name: ferrofm
description: One ferrofm training job, with its coordinator, parameter shards and workers
version: 0.2.0
kubeVersion: ">=1.31.0-0"
