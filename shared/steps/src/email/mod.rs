//! The `email` step.

mod message;
mod reply;
mod settings;
mod smtp;

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::step::{Action, Attempt, Outcome, Profile, Reply, Step};
use paceline_job::{Compiler, Problem, Scope, StepEntry};

use self::message::{EmailMessage, MessageTemplate};
use self::settings::Settings;
use self::smtp::SmtpClient;
use crate::Services;

struct Email {
    server: SmtpClient,
    template: MessageTemplate,
}

pub fn build(
    settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    compiler.job.check_no_retry_statuses(entry)?;
    let server = SmtpClient::compile(&settings, entry, compiler, services)?;
    Ok(Action::send(Email { server, template: MessageTemplate::compile(&settings, entry, compiler, services)? }))
}

impl Email {
    async fn send_message(&self, message: &EmailMessage, attempt: &Attempt) -> Result<Bytes, Outcome> {
        let message_id = message.derive_message_id(attempt);
        let mime_message = message.build_mime_message(&message_id, attempt).await.map_err(Outcome::Failed)?;
        let reply = self.server.send_message(&mime_message, attempt).await?;
        Ok(serde_json::json!({ "message_id": message_id, "reply": reply }).to_string().into())
    }
}

#[async_trait]
impl Step for Email {
    type Request = EmailMessage;

    fn profile(&self) -> Profile {
        Profile { concurrency: Some(1), ..Profile::new(self.server.get_destination()) }
    }

    fn prepare(&self, scope: &Scope) -> Result<EmailMessage, String> {
        self.template.render(scope)
    }

    async fn send(&self, messages: &[&EmailMessage], attempt: &Attempt) -> Reply {
        self.send_message(messages[0], attempt).await.map_or_else(|outcome| outcome, Outcome::Landed).into()
    }

    fn describe(&self, message: &EmailMessage) -> String {
        message.describe()
    }
}
