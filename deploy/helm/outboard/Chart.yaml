apiVersion: v2
name: outboard
description: Shares of a pool of GPUs for pods that have no NVIDIA device, driver or toolkit
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
