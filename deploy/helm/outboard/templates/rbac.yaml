apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "outboard.metadata" (list . "plugin") | nindent 2 }}
---
# To read a pod's annotations, and to learn that it has ended.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}-plugin
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Namespace }}-{{ .Release.Name }}-plugin}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-plugin, namespace: {{ quote .Release.Namespace }}}
{{- if .Values.server.enabled }}
---
# To find the servers.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "outboard.metadata" (list . "plugin") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "outboard.metadata" (list . "plugin") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-plugin}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-plugin, namespace: {{ quote .Release.Namespace }}}
{{- end }}
