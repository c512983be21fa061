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
  {{- if .Values.plugin.claims }}
  # To read what the scheduler has given a claim, and to publish the node's GPUs.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create, delete]}
  {{- end }}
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
