{{/* Each takes a list: the chart's context, and a component. */}}

{{- define "outboard.selector" -}}
app.kubernetes.io/name: outboard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "outboard.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "outboard.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Where a component's pods run. */}}
{{- define "outboard.placement" -}}
{{- $values := get (first .).Values (last .) -}}
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
priorityClassName: {{ $values.priorityClassName | quote }}
tolerations: {{ toJson $values.tolerations }}
enableServiceLinks: false
{{- end }}

{{/*
A container of the image, with the capabilities that come second in the list. It is root only because the node's
folders are root's.
*/}}
{{- define "outboard.container" -}}
{{- $image := (first .).Values.image -}}
image: {{ printf "%s:%v" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ toJson (last .) }}}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* This takes the context alone. */}}
{{- define "outboard.secret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}
