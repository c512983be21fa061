{{- if .Values.plugin.claims }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.outboard.dev
spec:
  selectors:
    - cel: {expression: 'device.driver == "outboard.dev"'}
{{- end }}
