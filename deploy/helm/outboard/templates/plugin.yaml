{{- $plugin := .Values.plugin }}
{{- if not (or .Values.server.enabled $plugin.externalServersSecret) }}
{{- fail "there would be no server; set server.enabled or plugin.externalServersSecret" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "outboard.metadata" (list . "plugin") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outboard.selector" (list . "plugin") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outboard.selector" (list . "plugin") | nindent 8 }}
    spec:
      {{- include "outboard.placement" (list . "plugin") | nindent 6 }}
      nodeSelector: {{ toJson $plugin.nodeSelector }}
      serviceAccountName: {{ .Release.Name }}-plugin
      containers:
        - name: plugin
          {{- include "outboard.container" (list . list) | nindent 10 }}
          args:
            - device-plugin
            - --shares={{ $plugin.shares }}
            - --offer={{ $plugin.offer }}
            - --max-weight={{ $plugin.maxWeight }}
            - --max-class={{ $plugin.maxClass }}
            - --dir={{ $plugin.dir }}
            {{- if $plugin.claims }}
            - --claims
            {{- end }}
            {{- with $plugin.defaultMemory }}
            - --default-memory={{ . }}
            {{- end }}
            {{- if .Values.server.enabled }}
            - --selector=app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=server
            - --port={{ .Values.server.port }}
            - --state-dir={{ .Values.server.stateDir }}
            - --token-file=/tokens/issuer-token
            - --fingerprint=$(FINGERPRINT)
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- if .Values.server.enabled }}
            - name: FINGERPRINT
              valueFrom: {secretKeyRef: {name: {{ include "outboard.secret" . }}, key: fingerprint}}
            {{- end }}
            {{- with $plugin.externalServersSecret }}
            - name: OUTBOARD_SERVER
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: addresses}}
            {{- end }}
          resources: {{ toJson $plugin.resources }}
          volumeMounts:
            - {name: own, mountPath: {{ quote $plugin.dir }}}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $plugin.claims }}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- end }}
            {{- if .Values.server.enabled }}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            {{- end }}
      volumes:
        - {name: own, hostPath: {path: {{ quote $plugin.dir }}, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: "{{ $plugin.kubeletDir }}/device-plugins", type: Directory}}
        - {name: pod-resources, hostPath: {path: "{{ $plugin.kubeletDir }}/pod-resources", type: Directory}}
        {{- if $plugin.claims }}
        - {name: plugins-registry, hostPath: {path: "{{ $plugin.kubeletDir }}/plugins_registry", type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        {{- end }}
        {{- if .Values.server.enabled }}
        - name: tokens
          secret:
            secretName: {{ include "outboard.secret" . }}
            defaultMode: 256
            items: [{key: issuer-token, path: issuer-token}]
        {{- end }}
