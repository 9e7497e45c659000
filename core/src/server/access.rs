//! Which token each call needs.

use subtle::ConstantTimeEq;

use crate::error::{Code, Error, Result};

const HEALTH: [&str; 3] = ["ServerLive", "ServerReady", "ModelReady"];
const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";
const CONTROL: [&str; 3] = ["RepositoryModelLoad", "RepositoryModelUnload", "Faults"];

#[derive(Clone, Default)]
pub struct Access {
    pub token: Option<String>,
    /// It is good for every call. With none, `token` is.
    pub control_token: Option<String>,
}

impl Access {
    /// `call` is a gRPC method, with or without its service. A REST route is named after its twin.
    pub fn check(&self, call: &str, authorization: &[u8]) -> Result<()> {
        let carries = |token: &String| match authorization.split_at_checked("Bearer ".len()) {
            Some((scheme, given)) => {
                bool::from(given.ct_eq(token.as_bytes())) && scheme.eq_ignore_ascii_case(b"Bearer ")
            }
            None => false,
        };
        if is_health_check(call) || self.control_token.as_ref().is_some_and(carries) {
            return Ok(());
        }
        if !self.token.as_ref().is_none_or(carries) {
            return Err(Error::new(Code::Unauthenticated, "The token is missing or wrong."));
        }
        if self.control_token.is_some() && CONTROL.contains(&name_of(call)) {
            let code = if self.token.is_some() { Code::PermissionDenied } else { Code::Unauthenticated };
            return Err(Error::new(code, "This call needs the control token."));
        }
        Ok(())
    }
}

/// It needs no token.
pub fn is_health_check(call: &str) -> bool {
    HEALTH.contains(&name_of(call)) || call.starts_with(HEALTH_SERVICE)
}

fn name_of(call: &str) -> &str {
    call.rsplit('/').next().unwrap_or(call)
}
