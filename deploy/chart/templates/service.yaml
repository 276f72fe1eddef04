apiVersion: v1
kind: Service
metadata:
  name: {{ include "ferrofm.name" . }}-coordinator
  labels: {{- include "ferrofm.labels" . | nindent 4 }}
spec:
  selector: {{- include "ferrofm.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports: [{ name: ferrofm, port: 7070 }]
