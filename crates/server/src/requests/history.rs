//! The requests for the timeline, the usage records, and the dashboard that shows them.

use outboard_protocol::control::history::{
    Counters, GetCounters, GetSite, GetTimeline, GetUsagePage, Site, Timeline, UsageReport,
};
use outboard_protocol::control::pods::pod_of_tenant;
use outboard_protocol::control::{Answer, RELEASE, Reason, Refusal};

use super::context::Context;

/// Returns the recent states of the sessions that the caller sees.
pub fn timeline(context: &mut Context, GetTimeline { seconds }: GetTimeline) -> Answer<Timeline> {
    Ok(context.shared.history.timeline(seconds, context.caller))
}

/// Returns the usage of the tenants that the caller sees.
pub fn usage(context: &mut Context, request: GetUsagePage) -> Answer<UsageReport> {
    let mut report = context.shared.history.usage(request, context.caller)?;
    // The problems name the server's files.
    if !context.caller.tenant.operator && !report.problems.is_empty() {
        report.problems = vec!["some usage records cannot be read or written; tell the server's operator".into()];
    }
    Ok(report)
}

/// Returns what the tenants that the caller sees have used since the server started.
pub fn counters(context: &mut Context, _: GetCounters) -> Answer<Counters> {
    let mut tenants = context.shared.history.since_start(context.caller);
    let tokens = context.shared.tokens.current();
    // Every pod that has ever run would otherwise keep its series of metrics.
    tenants.retain(|tenant, _| pod_of_tenant(tenant).is_none() || tokens.has_tenant(tenant));
    Ok(Counters { release: RELEASE.into(), tenants })
}

/// Tells where the dashboard is, and which certificate it has.
pub fn site(context: &mut Context, _: GetSite) -> Answer<Site> {
    let Some(endpoint) = context.shared.record.advertise.clone() else {
        return Err(Refusal::new(Reason::NotFound, "this server has no TCP port, and so no dashboard"));
    };
    let certificate = context.shared.certificate()?;
    Ok(Site { endpoint, certificate_pem: certificate.pem.clone(), fingerprint: certificate.fingerprint.to_string() })
}
