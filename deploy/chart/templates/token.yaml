{{- if not .Values.tokenSecret }}
{{- $name := printf "%s-token" (include "ferrofm.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "ferrofm.labels" . | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
