{{- if and .Values.server.enabled (not .Values.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "outboard.metadata" (list . "keys") | nindent 2 }}
data:
{{- with lookup "v1" "Secret" .Release.Namespace (include "outboard.secret" .) }}
  {{- toYaml .data | nindent 2 }}
{{- else }}
  {{- $made := genSelfSignedCertWithKey "outboard" nil (list "outboard") 36500 (genPrivateKey "ecdsa") }}
  key.json: {{ dict "format" 1 "certificate" $made.Cert "key" $made.Key | toJson | b64enc }}
  certificate.pem: {{ $made.Cert | b64enc }}
  fingerprint: {{ regexReplaceAll "-----[A-Z ]+-----|\\s" $made.Cert "" | b64dec | sha256sum | b64enc }}
  issuer-token: {{ randAlphaNum 48 | b64enc }}
  metrics-token: {{ randAlphaNum 48 | b64enc }}
{{- end }}
{{- end }}
