{{- $server := .Values.server }}
{{- if $server.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "outboard.metadata" (list . "server") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outboard.selector" (list . "server") | nindent 6 }}
  updateStrategy: {type: {{ $server.updateStrategy }}}
  template:
    metadata:
      labels:
        {{- include "outboard.selector" (list . "server") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: server
    spec:
      {{- include "outboard.placement" (list . "server") | nindent 6 }}
      automountServiceAccountToken: false
      hostPID: {{ $server.hostPID }}
      {{- if not $server.simulate }}
      nodeSelector: {{ toJson $server.nodeSelector }}
      {{- with $server.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      {{- end }}
      # The server keeps only the tokens' hashes, so its own container never sees them.
      initContainers:
        - name: tokens
          {{- include "outboard.container" (list . list) | nindent 10 }}
          command: [sh, -ec]
          args:
            - |
              chmod 700 "$OUTBOARD_STATE_DIR"
              outboard token create device-plugin --issuer --replace --from /tokens/issuer-token
              {{- if .Values.metrics.enabled }}
              outboard token create metrics --observer --replace --from /tokens/metrics-token
              {{- else }}
              outboard token revoke metrics 2>/dev/null || true
              {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          volumeMounts:
            - {name: state, mountPath: /var/lib/outboard}
            - {name: tokens, mountPath: /tokens, readOnly: true}
      containers:
        - name: server
          {{- /* Its workers become the user nobody, and it must still be able to end them. */}}
          {{- include "outboard.container" (list . (list "SETUID" "SETGID" "KILL")) | nindent 10 }}
          args:
            - serve
            - {{ printf "--listen=%s:%v" $server.listen $server.port | quote }}
            {{- if $server.hostPort }}
            - --advertise=$(NODE_NAME)
            {{- end }}
            {{- with $server.simulate }}
            - --simulate={{ . }}
            {{- end }}
            {{- range $server.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if $server.simulate }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- end }}
          ports:
            - name: outboard
              containerPort: {{ $server.port }}
              {{- if $server.hostPort }}
              hostPort: {{ $server.port }}
              {{- end }}
          # Not /health: a server that drains must stay in the Service, or its metrics would stop.
          readinessProbe: {tcpSocket: {port: outboard}, periodSeconds: 2}
          resources: {{ toJson $server.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/outboard}
            - {name: key, mountPath: /var/lib/outboard/key.json, subPath: key.json, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, hostPath: {path: {{ quote $server.stateDir }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        - name: key
          secret:
            secretName: {{ include "outboard.secret" . }}
            defaultMode: 256
            items: [{key: key.json, path: key.json}]
        - name: tokens
          secret:
            secretName: {{ include "outboard.secret" . }}
            defaultMode: 256
            items:
              - {key: issuer-token, path: issuer-token}
              {{- if .Values.metrics.enabled }}
              - {key: metrics-token, path: metrics-token}
              {{- end }}
{{- end }}
