"""Pickles of release 0.1 name `Form` as this module's `Layout`, so the module must stay."""

from relive.integrations.agilerl.form import Form

Layout = Form
