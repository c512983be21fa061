{{- if and .Values.server.enabled .Values.metrics.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "outboard.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "outboard.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.server.port }}, targetPort: outboard}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "outboard.metadata" (list $ "metrics") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "outboard.selector" (list $ "metrics") | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      interval: {{ quote .interval }}
      # So that `namespace` and `pod` are those of the pod that uses the GPU, and not the server's.
      honorLabels: true
      authorization:
        credentials: {name: {{ include "outboard.secret" $ }}, key: metrics-token}
      tlsConfig:
        serverName: outboard
        ca:
          secret: {name: {{ include "outboard.secret" $ }}, key: certificate.pem}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
{{- end }}
