apiVersion: v2
name: octavo
description: An OpenAI-compatible inference server for FP8 language models
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep action.
kubeVersion: ">=1.30.0-0"
