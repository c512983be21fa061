//! The Kubernetes device plugin.
